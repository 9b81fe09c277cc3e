-- One row per message. The text is cut out of the rollout that holds it.
create or replace macro _messages(source) as table
with _listed as (
    select
        *,
        from_json(
            message_spans,
            '[{"role": "varchar", "column": "varchar", "start": "bigint", "length": "bigint"}]'
        ) as _spans
    from query_table(source)
    where message_spans is not null
),

_spread as (select *, unnest(_spans) as _span, unnest(range(len(_spans))) as _place from _listed)

select
    run_id, split, step, group_id, rollout_id,
    _place as "position",
    _span.role as role,
    _span."column" = 'prompt' as in_prompt,
    _span.length as chars,
    source_file, source_line,
    substring(
        case _span."column" when 'prompt' then prompt when 'response' then response else earlier_turns end,
        _span.start + 1, _span.length
    ) as text
from _spread;

-- `rollouts` plus `policy_text`: the policy's own turns, without replies from tools or users.
create or replace macro _policy_texts(source) as table
with _listed as (
    select
        *,
        list_filter(
            from_json(
                message_spans,
                '[{"role": "varchar", "column": "varchar", "start": "bigint", "length": "bigint"}]'
            ),
            lambda s: s."column" != 'prompt'
        ) as _spans
    from query_table(source)
),

_cut as (
    select
        *,
        list_transform(
            list_filter(_spans, lambda s: coalesce(s.role, 'assistant') = 'assistant'),
            lambda s: substring(
                if(s."column" = 'response', response, earlier_turns), s.start + 1, s.length
            )
        ) as _turns
    from _listed
)

select
    * exclude (_spans, _turns),
    regexp_replace(
        if(
            len(_spans) > 0 and response is not null,
            coalesce(array_to_string(_turns, chr(10)), ''),
            response
        ),
        _answer_pattern('PADDING'), '', 'g'
    ) as policy_text
from _cut;
