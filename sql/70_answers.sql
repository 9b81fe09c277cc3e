-- The rules are in 00_presets.sql. These macros match rlgroup_frames/_transforms/answers.py.

create or replace macro _without_thousands(x) as
if(regexp_matches(x, _answer_pattern('THOUSANDS')), regexp_replace(x, '[,~]', '', 'g'), x);

-- Read "B. Rome" as the choice B, but only if the other side is a bare letter.
create or replace macro _as_choice(x, other) as
if(regexp_matches(other, _answer_pattern('LETTER')), regexp_replace(x, '§.*', ''), x);

create or replace macro _answer_value(x) as
_finite(
    try_cast(regexp_extract(x, _answer_pattern('VALUE'), 1) as double)
    / coalesce(try_cast(regexp_extract(x, _answer_pattern('VALUE'), 2) as double), 1)
);

create or replace macro _both_are(kind, x, y) as
regexp_matches(x, _answer_pattern(kind)) and regexp_matches(y, _answer_pattern(kind));

create or replace macro _near(x, y, share) as abs(x - y) <= share * greatest(abs(x), abs(y));

-- Whether `rounded` is `exact`, truncated or rounded to the decimals in `spelling`.
create or replace macro _rounds_to(exact, rounded, spelling) as
coalesce(
    abs(exact - rounded)
        < 0.999 * pow(10, -nullif(len(regexp_extract(spelling, '\.([0-9]+)%?$', 1)), 0)),
    false
);

-- The same rows plus answer and matches_reference, which is null if it cannot be judged.
create or replace macro answers(source, form := 'auto') as table
with _input as materialized (from _given(source, ['response'], ['reference'])),

_texts as materialized (
    select
        _row,
        regexp_replace(_as_text(given_response), _answer_pattern('PADDING'), '', 'g') as _response,
        _as_text(given_reference) as _reference
    from (from _input union all by name select null as given_reference where false)
),

_found as materialized (select _row, _reference, _answer_in(_response, form) as _answer from _texts),

_spellings as materialized (
    select _row, _answer, _spelled(_answer) as _x, _spelled(_reference) as _y from _found
),

_numbers as materialized (
    select
        _row, _answer,
        _without_thousands(_as_choice(_x, _y)) as _ours,
        _without_thousands(_as_choice(_y, _x)) as _theirs,
        _answer_value(_ours) as _a,
        _answer_value(_theirs) as _b,
        ends_with(_ours, '%') = ends_with(_theirs, '%') as _same_unit,
        _both_are('INTEGER', _ours, _theirs) as _integers
    from _spellings
),

_verdicts as (
    select
        _row, _answer,
        case
            when coalesce(regexp_matches(_theirs, _answer_pattern('NO_REFERENCE')), true) then null
            when _ours = _theirs then true
            -- A double cannot tell very long integers apart.
            when _same_unit and _near(_a, _b, 1e-12)
                and (not _integers or (_a = _b and abs(_a) < 1e15)) then true
            when regexp_matches(_theirs, _answer_pattern('ALTERNATIVES'))
                and list_contains(string_split(_theirs, '/'), _ours) then null
            when regexp_matches(_ours, _answer_pattern('DOTTED_THOUSANDS'))
                and replace(_ours, '.', '') = _theirs then null
            when _answer = '' then false
            when _a - _b is not null and (
                _integers or not (
                    _near(_a, _b, _answer_rounding())
                    or _rounds_to(_a, _b, _theirs) or _rounds_to(_b, _a, _ours)
                    or (not _same_unit and (
                        _near(_a * 100, _b, _answer_rounding())
                        or _near(_a, _b * 100, _answer_rounding())
                    ))
                )
            ) then false
            when _both_are('LETTER', _ours, _theirs) or _both_are('YES_OR_NO', _ours, _theirs)
                or _both_are('TRUE_OR_FALSE', _ours, _theirs) then false
            when regexp_matches(_ours, _answer_pattern('DECIMAL_COMMA'))
                and not regexp_matches(_theirs, _answer_pattern('INTEGER')) then null
            when regexp_matches(_ours, _answer_pattern('CANDIDATES')) and _a is null and (
                _b is not null or regexp_matches(_theirs, _answer_pattern('LETTER'))
                or list_contains(regexp_split_to_array(_ours, '[,;/]'), _theirs)
            ) then false
        end as _matches
    from _numbers
)

select
    columns('(?s)^given_(.*)') as '\1', _answer as answer, _matches as matches_reference
from (
    select columns(lambda c: lower(c) not in ('given_answer', 'given_matches_reference'))
    from _input join _verdicts using (_row)
) as _judged
order by _judged._row;
