-- What the other macros share. Names that start with an underscore are not public.

-- The source's rows, numbered in their order.
create or replace macro _numbered(source) as table
select *, row_number() over () as _row from query_table(source);

create or replace macro _has_column(source, wanted) as
(select count(*) > 0 from (describe from query_table(source)) where column_name = wanted);

-- Null in place of NaN and infinity, on which the engines' aggregates disagree.
create or replace macro _finite(x) as case when isfinite(x) then x end;

-- Whether values from lo to hi are equal but for rounding.
create or replace macro _is_flat(lo, hi) as hi - lo <= 1e-6 * greatest(1, abs(lo), abs(hi));

create or replace macro _json_number(doc, field) as
try_cast(
    case json_extract_string(doc, '/' || replace(replace(field, '~', '~0'), '/', '~1'))
        when 'true' then '1'
        when 'false' then '0'
        else json_extract_string(doc, '/' || replace(replace(field, '~', '~0'), '/', '~1'))
    end as double
);

-- The finite value of a column or, failing that, of a reward component.
create or replace macro _score(rollout, metric) as
_finite(
    case
        when metric = 'reward' then try_cast(rollout.reward as double)
        else coalesce(
            _json_number(to_json(rollout), metric), _json_number(rollout.components, metric)
        )
    end
);

-- The source with every optional column present. _solo keeps null group ids apart.
create or replace macro _rollouts(source) as table
with _padded as (
    from _numbered(source)
    union all by name
    select
        null as run_id, null as split, null as step, null as task_id, null as prompt_key,
        null as prompt, null as data_source, null as reward, null as components,
        null as response_chars, null as response_tokens
    where false
)
select
    * replace (
        run_id::varchar as run_id, split::varchar as split, step::bigint as step,
        task_id::varchar as task_id, prompt_key::varchar as prompt_key, prompt::varchar as prompt,
        data_source::varchar as data_source, components::varchar as components,
        response_chars::bigint as response_chars, response_tokens::bigint as response_tokens
    ),
    case when group_id is null then _row end as _solo
from _padded;

-- The same, with the metric as _value.
create or replace macro _scored(source, metric) as table
select *, _score(_rollout, metric) as _value
from _rollouts(source) as _rollout
where case
    when _has_column(source, metric) or _has_column(source, 'components') then true
    else error('The table lacks ' || metric || '.')
end;
