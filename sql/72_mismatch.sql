-- One row per run, split and step: how far the sampler's and the trainer's log-probabilities
-- disagree. The source has a row per token.
create or replace macro mismatch(source, low := 0.5, high := 2, sequence_high := 3) as table
with _padded as (
    from _given(
        source,
        ['rollout_id', 'sampler_logprob', 'trainer_logprob'],
        ['run_id', 'split', 'step', 'group_id', 'in_loss']
    )
    union all by name
    select
        null as given_run_id, null as given_split, null as given_step, null as given_group_id,
        null as given_rollout_id, null as given_in_loss,
        null as given_sampler_logprob, null as given_trainer_logprob
    where false
),

_tokens as (
    select
        _as_text(given_run_id) as run_id,
        _as_text(given_split) as split,
        _as_integer(given_step, 'step') as step,
        _as_text(given_group_id) as group_id,
        _as_key(given_rollout_id) as rollout_id,
        _as_number(given_trainer_logprob, 'trainer_logprob')
            - _as_number(given_sampler_logprob, 'sampler_logprob') as _logged
    from _padded
    where _as_number(given_in_loss, 'in_loss') is distinct from 0
),

_ratios as (
    select
        *,
        _finite(_logged) as _gap,
        -- The cap keeps the results finite for a placeholder such as -9999.
        if(_gap > 80, 80, _gap) as _bounded,
        exp(_bounded) as _ratio,
        if(_ratio > high, high, _ratio) as _weight
    from _tokens
    where _logged is not null
),

_rollouts as (
    select
        run_id, split, step,
        count(_gap) as _n,
        count(*) - count(_gap) as _non_finite,
        sum(_gap) as _total,
        sum(abs(_gap)) as _abs,
        sum(_ratio - 1 - _bounded) as _k3,
        sum(_weight) as _weights,
        sum(_weight * _weight) as _squares,
        count(*) filter (_ratio < low or _ratio > high) as _outside
    from _ratios
    group by run_id, split, step, group_id, rollout_id
)

select
    run_id, split, step,
    count(*) filter (_n > 0) as n_rollouts,
    sum(_n)::bigint as n_tokens,
    (0 - sum(_total)) / n_tokens as k1,
    sum(_k3) / n_tokens as k3,
    sum(_abs) / n_tokens as mean_abs,
    sum(_weights) ** 2 / nullif(n_tokens * sum(_squares), 0) as ess,
    sum(_outside) / nullif(n_tokens, 0) as masked_token_share,
    count(*) filter (_total > ln(sequence_high)) / nullif(n_rollouts, 0) as masked_sequence_share,
    sum(_non_finite)::bigint as n_non_finite
from _rollouts
where _fail_with(
    if(
        0 <= low and low < high and sequence_high > 0,
        null, 'The bounds must have 0 <= low < high, and sequence_high > 0.'
    )
)
group by run_id, split, step
order by run_id nulls first, split nulls first, step nulls first;
