-- The same groups plus kept, reason, n_kept (rollouts) and critic_gap (a kept group's mean reward).
create or replace macro filter_groups(
    source, rule := 'dapo', threshold := 1e-6, reward_range := null
) as table
with _input as (
    select
        columns('(?s).+') as 'given_\0',
        n_rollouts, n_scored, reward_mean, reward_std, reward_min, reward_max,
        coalesce(unpack(
            if(alias(columns(*)) = 'run_id', try_cast(columns(*) as varchar), null)
        )) as _run_id,
        row_number() over () as _row,
        _rule_named(rule) as _preset
    from query_table(source)
    where _check_columns(
        struct_pack(unpack(typeof([columns(*)]))),
        ['n_rollouts', 'n_scored', 'reward_mean', 'reward_std', 'reward_min', 'reward_max'], []
    )
),

_spans as (
    select *, min(reward_min) over _run as _lowest, max(reward_max) over _run as _highest
    from _input
    window _run as (partition by _run_id)
),

_tested as (
    select
        *,
        _is_flat(reward_min, reward_max) as _flat,
        reward_mean > _range_bottom(reward_range, _lowest, _highest)
            and reward_mean < _range_top(reward_range, _lowest, _highest) as _inside,
        case _preset.test
            when 'varies' then not _flat
            when 'loo-varies' then not _flat and n_scored > 2
            when 'population-std'
                then reward_std * sqrt(greatest(n_scored - 1, 0) / n_scored) > threshold::double
            when 'sample-std' then reward_std > threshold::double
            when 'spread' then reward_max - reward_min > threshold::double
        end as _passes,
        _preset.test = 'loo-varies' and (
            _is_flat(reward_min, (n_scored * reward_mean - reward_max) / (n_scored - 1))
            or _is_flat((n_scored * reward_mean - reward_min) / (n_scored - 1), reward_max)
        ) as _lone_outlier
    from _spans
),

_judged as (
    select
        columns(lambda c: lower(c) not in (
            'given_kept', 'given_reason', 'given_n_kept', 'given_critic_gap'
        )),
        coalesce(_lone_outlier, false) as _lone,
        case
            when n_scored < n_rollouts then ('missing_reward', _preset.keeps_missing)
            when _preset.test = 'mean' and _inside then ('mean_in_range', true)
            when _preset.test = 'mean' then ('mean_out_of_range', false)
            when n_rollouts = 1 then ('singleton', _preset.keeps_singleton)
            when _passes then ('varies', true)
            when _inside and _preset.keeps_interior then ('constant_interior', true)
            when _flat then ('flat', false)
            when _preset.test = 'loo-varies' then ('pair', false)
            else ('below_threshold', false)
        end::struct(reason varchar, kept boolean) as _verdict
    from _tested
)

select
    columns('(?s)^given_(.*)') as '\1',
    _verdict.kept as kept,
    _verdict.reason as reason,
    if(_verdict.kept, n_rollouts - _lone::int, 0)::bigint as n_kept,
    case when _verdict.kept then reward_mean end as critic_gap
from _judged
order by _judged._row;
