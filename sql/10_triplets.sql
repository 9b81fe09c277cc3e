-- Only a non-empty list of integers is a key. The type is tested too, because ['1'] prints as [1].
create or replace macro _token_key(ids) as
case
    when regexp_full_match(typeof(ids), 'VARCHAR|JSON|U?((TINY|SMALL|BIG|HUGE)INT|INTEGER)\[\d*\]')
        and regexp_full_match(
            ids::varchar,
            '[ \t\r\n]*\[[ \t\r\n]*-?(0|[1-9]\d*)[ \t\r\n]*'
            || '(,[ \t\r\n]*-?(0|[1-9]\d*)[ \t\r\n]*)*\][ \t\r\n]*'
        )
    then replace(regexp_replace(ids::varchar, '[ \t\r\n]', '', 'g'), '-0', '0')
end;

-- One row per call that survives dedup: within an attempt, the last call wins per prompt.
-- A call without a key is no duplicate of anything, so it stays.
create or replace macro triplets(source) as table
with _input as materialized (from _numbered(source)),

_padded as (
    from _input
    union all by name
    select
        null as run_id, null as prompt_key, null as prompt_token_ids, null as status,
        null as http_status, null as response_tokens, null as response_token_ids
    where false
),

_keyed as (
    select
        _row, run_id::varchar as _run, rollout_id, attempt_id, seq,
        coalesce(_token_key(prompt_token_ids), prompt_key::varchar) as _key,
        status::varchar is distinct from 'error'
            and coalesce(http_status::bigint, 0) < 400
            and response_tokens::bigint is distinct from 0
            and not (
                _has_column(source, 'response_token_ids')
                and regexp_full_match(
                    coalesce(response_token_ids::varchar, ''),
                    '\s*(\[\s*\]|\{\s*\}|null|false|0|"")?\s*'
                )
            ) as _trainable
    from _padded
    where case
        when _has_column(source, 'prompt_key') or _has_column(source, 'prompt_token_ids') then true
        else error('The table needs a prompt_token_ids or a prompt_key column.')
    end
),

_survivors as (
    select _row, _run, _trainable
    from _keyed
    qualify _key is null or rollout_id is null or 1 = row_number() over (
        partition by _run, rollout_id, attempt_id, _key order by seq desc nulls last, _row desc
    )
)

select
    columns(lambda c: c not in ('_row', '_run', '_trainable', 'trainable')),
    _trainable as trainable
from _input join _survivors using (_row)
order by
    _run nulls first, rollout_id nulls first, attempt_id nulls first, seq nulls first, _input._row;
