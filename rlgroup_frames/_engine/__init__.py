"""Make and cache declared tables, partition by partition."""
