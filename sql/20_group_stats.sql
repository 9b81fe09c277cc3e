-- The given bound, or else the run's own. If all rewards are equal, the range is widened to cover 0
-- to 1.
create or replace macro _range_bottom(reward_range, lowest, highest) as
coalesce((reward_range::double[])[1], if(_is_flat(lowest, highest), least(lowest, 0), lowest));

create or replace macro _range_top(reward_range, lowest, highest) as
coalesce((reward_range::double[])[2], if(_is_flat(lowest, highest), greatest(highest, 1), highest));

create or replace macro _classified(source, metric, reward_range, by_source) as table
with _groups as (
    select
        run_id, split, step, group_id, _solo,
        case when by_source then _as_text(given_data_source) end as data_source,
        count(*) as n_rollouts,
        count(_value) as n_scored,
        avg(_value) as _mean,
        stddev_samp(_value) as _std,
        min(_value) as reward_min,
        max(_value) as reward_max
    from _scored(source, metric, if(by_source, ['data_source'], []))
    group by all
),

_spans as (
    select *, min(reward_min) over _run as _lowest, max(reward_max) over _run as _highest
    from _groups
    window _run as (partition by run_id)
),

_ranges as (
    select
        *,
        _range_bottom(reward_range, _lowest, _highest) as _bottom,
        _range_top(reward_range, _lowest, _highest) as _top
    from _spans
)

select
    run_id, split, step, group_id, n_rollouts, n_scored,
    -- Equal rewards get an exact mean and a standard deviation of 0, despite float error.
    if(reward_min = reward_max, reward_min, _mean) as reward_mean,
    if(reward_min = reward_max and n_scored > 1, 0, _std) as reward_std,
    reward_min, reward_max,
    case
        when _bottom >= _top then error('The reward range must go from low to high.')
        when n_scored = 0 then 'unscored'
        when n_scored = 1 then 'singleton'
        when not _is_flat(reward_min, reward_max) then 'mixed'
        when _is_flat(_bottom, reward_min) then 'all_min'
        when _is_flat(reward_max, _top) then 'all_max'
        else 'constant'
    end as signal,
    data_source, _solo
from _ranges;

-- One row per group. Statistics cover finite rewards; a null group_id is a group of its own.
create or replace macro group_stats(source, metric := 'reward', reward_range := null) as table
select * exclude (data_source, _solo)
from _classified(source, metric, reward_range, false)
order by run_id nulls first, split nulls first, step nulls first, group_id nulls first, _solo;
