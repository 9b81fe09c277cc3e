-- What the other macros share. Names that start with an underscore are not public.

-- Null in place of NaN and infinity, on which the engines' aggregates disagree.
create or replace macro _finite(x) as case when isfinite(x) then x end;

-- Whether values from lo to hi are equal, up to rounding error.
create or replace macro _is_flat(lo, hi) as hi - lo <= 1e-6 * greatest(1, abs(lo), abs(hi));

-- An error if there is a message, and otherwise true.
create or replace macro _fail_with(message) as
case when message is null then true else error(message) end;

-- Reading a column. These match rlgroup_frames/_transforms/values.py.

-- A value in its own type, with null for NaN, which is how pandas writes a missing id.
create or replace macro _as_key(x) as
case when typeof(x) in ('FLOAT', 'DOUBLE') and isnan(try_cast(x as double)) then null else x end;

create or replace macro _as_text(x) as _as_key(x)::varchar;

-- True, or an error that names the column.
create or replace macro _check_numeric(type_name, label) as
case
    when regexp_matches(type_name, '\]$|^(STRUCT|MAP|DATE|TIME|INTERVAL|BLOB|UUID)')
        then error('The column ' || label || ' must hold numbers, not ' || type_name || '.')
    else true
end;

-- Text that is not a number becomes null.
create or replace macro _as_number(x, label) as
case when _check_numeric(typeof(x), label) then try_cast(x as double) end;

-- Halves round to even, as a cast from double does, and NaN is null.
create or replace macro _as_integer(x, label) as
case
    when typeof(x) in ('INTEGER', 'BIGINT') then try_cast(x as bigint)
    when x is null or isnan(_as_number(x, label)) then null
    else coalesce(
        -- A double would lose the last digits of a large integer.
        case when regexp_full_match(x::varchar, '-?\d+') then try_cast(x as bigint) end,
        try_cast(_as_number(x, label) as bigint),
        error('The column ' || label || ' must hold whole numbers, not "' || x::varchar || '".')
    )
end;

-- Checking the source. `struct_pack(unpack(typeof([columns(*)])))` gives its `shape`: each column's
-- name, with its type followed by []. DuckDB works that out once, so a check on it costs nothing.
-- Without the brackets, a column of the null type would make it do so for every row.

create or replace macro _names(shape) as json_keys(to_json(shape));

create or replace macro _has(shape, wanted) as list_contains(_names(shape), wanted);

create or replace macro _type_of(shape, wanted) as
left(json_extract_string(to_json(shape), '$.*')[list_position(_names(shape), wanted)], -2);

-- The column that a name probably means: step for Step and for global_step.
create or replace macro _meant(spelling) as
if(list_contains(_step_names(), lower(spelling)), 'step', lower(spelling));

-- An error message if a wanted column is absent but seems to be there under another name.
create or replace macro _misspelling(present, wanted) as
list_transform(
    list_filter(
        present,
        lambda n: list_contains(wanted, _meant(n)) and not list_contains(present, _meant(n))
    ),
    lambda n: 'The table has ' || n || ' but no ' || _meant(n) || '. Rename it to ' || _meant(n)
        || ', or to another name if it means something else.'
)[1];

create or replace macro _absence(present, required) as
'The table lacks ' || list_filter(required, lambda n: not list_contains(present, n))[1] || '.';

-- True, or an error. DuckDB would read Step as step, and Polars would not, so both refuse it.
create or replace macro _check_columns(shape, required, optional) as
_fail_with(
    coalesce(_misspelling(_names(shape), required || optional), _absence(_names(shape), required))
);

-- The source's rows, numbered in their order. Its columns get the prefix given_, which no working
-- column has, so that none of them can clash. `columns('(?s)^given_(.*)') as '\1'` takes it off.
create or replace macro _given(source, required, optional) as table
select columns('(?s).+') as 'given_\0', row_number() over () as _row
from query_table(source)
where _check_columns(struct_pack(unpack(typeof([columns(*)]))), required, optional);

-- Finding a score, which is a column or else a reward component.

create or replace macro _components_json(shape, components) as
case
    when not _has(shape, 'given_components') then null
    when starts_with(typeof(components), 'STRUCT') then to_json(components)::varchar
    else components::varchar
end;

create or replace macro _json_pointer(field) as
'/' || replace(replace(field, '~', '~0'), '/', '~1');

-- Null if the component is absent or not a number, or the JSON is invalid.
create or replace macro _component(doc, field) as
case when json_valid(doc) then try_cast(
    json_extract_string(doc, _json_pointer(field))
        .regexp_replace('^true$', '1')
        .regexp_replace('^false$', '0')
    as double
) end;

-- The score of a row of a _given table. SQL cannot name a column that may not exist, so the caller
-- picks column_value from all columns by their names.
create or replace macro _score(score, shape, column_value, components) as
case
    when not _has(shape, 'given_' || score)
        then _component(_components_json(shape, components), score)
    when _check_numeric(_type_of(shape, 'given_' || score), score) then column_value
end;

-- The components of each row of a _given table. No rows if the score is a column.
create or replace macro _components_to_search(numbered, score) as table
select _components_json(struct_pack(unpack(typeof([columns(*)]))), given_components) as _doc
from (
    from query_table(numbered)
    -- `not` cannot take an argument that uses unpack.
    where if(_has(struct_pack(unpack(typeof([columns(*)]))), 'given_' || score), false, true)
    union all by name
    select null as given_components where false
);

-- True if the score is a column, or some row's component, or there are no rows. Else an error.
create or replace macro _check_score(numbered, score) as
case
    when not exists (from _components_to_search(numbered, score) limit 1) then true
    when exists (
        from _components_to_search(numbered, score)
        where if(json_valid(_doc), json_exists(_doc, _json_pointer(score)), false)
        limit 1
    ) then true
    else error('The table lacks ' || score || ': no column or reward component has that name.')
end;

-- A row per rollout, with its keys and the finite metric as _value. _solo keeps null group ids
-- apart. `extra` lists the optional columns that the caller reads besides.
create or replace macro _scored(source, metric, extra) as table
with _input as not materialized (
    from _given(source, ['group_id'], ['run_id', 'split', 'step'] || extra)
),

_padded as (
    from _input
    union all by name
    select
        null as given_run_id, null as given_split, null as given_step, null as given_group_id,
        null as given_task_id, null as given_prompt_key, null as given_prompt,
        null as given_data_source, null as given_response_chars, null as given_response_tokens,
        null as given_components, null as _no_reward
    where false
),

-- Picking by name reads every column, so the usual metric, reward, has a shortcut.
_picked as (
    select
        *,
        coalesce(unpack(try_cast(columns('^(given_reward|_no_reward)$') as double))) as _reward,
        coalesce(unpack(
            if(alias(columns(*)) = 'given_' || metric, try_cast(columns(*) as double), null)
        )) as _column
    from _padded
    where (select _check_score('_input', metric))
)

select
    *,
    _as_text(given_run_id) as run_id,
    _as_text(given_split) as split,
    _as_integer(given_step, 'step') as step,
    _as_key(given_group_id) as group_id,
    case when group_id is null then _row end as _solo,
    _finite(_score(
        metric,
        struct_pack(unpack(typeof([columns(*)]))),
        if(metric = 'reward', _reward, _column),
        given_components
    )) as _value
from _picked;
