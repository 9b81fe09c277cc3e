-- The same rows plus advantage. weights, such as {'accuracy': 1, 'format': 0.5}, builds the
-- reward from columns or reward components.
create or replace macro advantages(source, estimator := 'verl/grpo', weights := null) as table
with _input as materialized (
    from _given(source, ['group_id'], ['run_id', 'split', 'step', 'response_tokens'])
),

_weights as (
    select
        key as _name,
        coalesce(
            _finite(try_cast(value as double)),
            error('The weight of ' || key || ' must be a finite number.')
        ) as _weight
    from json_each(coalesce(nullif(to_json(weights), '{}'), '{"reward": 1}')::json)
    where _check_score('_input', key)
),

_padded as (
    from _input
    union all by name
    select
        null as given_run_id, null as given_split, null as given_step, null as given_group_id,
        null as given_response_tokens, null as given_components
    where false
),

_values as (
    select
        *,
        _score(
            _name,
            struct_pack(unpack(typeof([columns(*)]))),
            coalesce(unpack(
                if(alias(columns(*)) = 'given_' || _name, try_cast(columns(*) as double), null)
            )),
            given_components
        ) as _value
    from _padded, _weights
),

_parts as (
    select
        _row, _rule, _name, _weight,
        _as_key(given_run_id) as run_id,
        _as_key(given_split) as split,
        _as_key(given_step) as step,
        _as_key(given_group_id) as group_id,
        case when group_id is null then _row end as _solo,
        coalesce(_finite(_as_number(given_response_tokens, 'response_tokens')), 1) as _tokens,
        -- TRL's nansum skips a null or NaN component, but not an infinite one.
        nullif(_value * if(_rule.per_component, 1, _weight), 'nan'::double) as _share
    from _values, (select _estimator_named(estimator) as _rule)
),

-- One row per rollout, or per rollout and component if components are normalized separately.
_rewards as (
    select
        _row, run_id, split, step, group_id, _solo, _rule, _tokens,
        case when _rule.per_component then _name end as _component,
        if(_rule.per_component, _weight, 1) as _factor,
        case when _rule.missing = 'skipped' or count(_share) = count(*)
            then _finite(sum(_share order by _name))
        end as _reward
    from _parts
    group by _row, run_id, split, step, group_id, _solo, _rule, _tokens, _component, _factor
),

_centers as (
    select
        *,
        count(*) over _group as _size,
        count(_reward) over _group as _n,
        avg(_reward) over _group as _mean,
        min(_reward) over _group = max(_reward) over _group as _equal,
        _reward - if(_equal, _reward, _mean) as _gap,
        if(_equal, 0, stddev_samp(_reward) over _group) as _std,
        stddev_samp(_reward) over (partition by run_id, split, step, _component) as _batch_std
    from _rewards
    window _group as (partition by run_id, split, step, group_id, _solo, _component)
),

-- The siblings' standard deviation subtracts a row's term from the group's sum of squares. That
-- loses precision only for the row farthest from the mean, whose value is computed directly.
_distances as (
    select *, abs(_gap) = max(abs(_gap)) over _group as _far
    from _centers
    window _group as (partition by run_id, split, step, group_id, _solo, _component)
),

_outliers as (
    select
        *,
        _far and count_if(_far) over _group = 1 as _farthest,
        case when not _farthest then _reward end as _others
    from _distances
    window _group as (partition by run_id, split, step, group_id, _solo, _component)
),

_scales as (
    select
        *,
        case
            when _n = 1 then if(_rule.singleton = 'reward', _reward, _reward * 0)
            when _rule.baseline = 'loo' then _gap * _n / (_n - 1)
            else _gap
        end as _centered,
        case
            when _n = 1 or _rule.scale = 'none' then 1
            when _rule.scale = 'std' then _std
            when _rule.scale = 'batch-std' then _batch_std
            when _rule.scale = 'mean' then _mean
            when _n <= 2 then 0
            when not _farthest
                then sqrt(greatest(_std ** 2 * (_n - 1) - _gap ** 2 * _n / (_n - 1), 0) / (_n - 2))
            when min(_others) over _group = max(_others) over _group then 0
            else stddev_samp(_others) over _group
        end * if(
            _rule.population and _n > 1,
            sqrt(greatest(1 - 1 / greatest(_n - (_rule.scale = 'loo-std')::int, 1), 0)), 1
        ) as _scale
    from _outliers
    window _group as (partition by run_id, split, step, group_id, _solo, _component)
),

_terms as (
    select
        *,
        case
            when _rule.missing = 'voids' and _n < _size then null
            when _scale > 0 or _rule.at_zero = 'divide' then _centered / (_scale + _rule.epsilon)
            when _rule.at_zero = 'undivided' then _centered
            else _centered * 0
        end as _term
    from _scales
),

_sums as (
    select
        _row, run_id, split, step, _rule, _tokens,
        case when _rule.missing = 'skipped' or count(_term) = count(*)
            then sum(_factor * _term order by _component)
        end as _sum
    from _terms
    group by _row, run_id, split, step, _rule, _tokens
),

_clipped as (
    select
        *,
        case
            when _rule.zero_empty = 'before' and _tokens = 0 then _sum * 0
            when abs(_sum) > _rule.clip then sign(_sum) * _rule.clip
            else _sum
        end as _raw,
        case when _sum is not null then if(_rule.whiten = 'rows', 1, _tokens) end as _mass
    from _sums
),

_batches as (
    select
        *,
        sum(_mass) over _batch as _total,
        count(_raw) over _batch = count(*) over _batch as _whole,
        _raw - sum(_mass * _raw) over _batch / nullif(_total, 0) as _offset
    from _clipped
    window _batch as (partition by run_id, split, step)
),

_divisors as (
    select
        *,
        sum(_mass * _offset ** 2) over (partition by run_id, split, step) as _squares,
        case _rule.whiten
            when 'tokens' then sqrt(_squares / greatest(_total - 1, 1) + 1e-8)
            when 'tokens-floor' then sqrt(greatest(_squares / _total, 1e-8))
            when 'rows' then sqrt(_squares / greatest(_total - 1, 1)) + _rule.epsilon_rows
        end as _divisor
    from _batches
),

_results as (
    select
        _row,
        case
            when _rule.whiten = 'none' then _raw
            when _rule.missing = 'voids' and not _whole then null
            when _divisor > 0 then _offset / _divisor
            else _offset
        end as _whitened,
        case
            when _whitened is null then if(_rule.missing = 'skipped', 0, null)
            when _rule.zero_empty = 'after' and _tokens = 0 then 0
            else _whitened
        end as _advantage
    from _divisors
)

select columns('(?s)^given_(.*)') as '\1', _advantage as advantage
from (select columns(lambda c: lower(c) != 'given_advantage') from _input)
join _results using (_row)
order by _results._row;
