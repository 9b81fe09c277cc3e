-- The same rows plus shaped_reward: reward less DAPO's overlong penalty.
create or replace macro shape_overlong(
    source, max_tokens, buffer, factor := 1, capped := false
) as table
with _excess as (
    select *, (response_tokens::double - (max_tokens::double - buffer)) / buffer as _over
    from query_table(source)
)

select
    columns(lambda c: c not in ('_over', 'shaped_reward')),
    reward::double - factor::double * case
        when buffer <= 0 then error('The overlong buffer must be at least one token.')
        when _over < 0 then 0
        when _over > 1 and capped then 1
        else _over
    end as shaped_reward
from _excess;
