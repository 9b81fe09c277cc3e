-- One row per run, split and step: a behavior's share, and how strongly the advantages favor it.
create or replace macro push(source, behavior) as table
with _rollouts as (
    select
        run_id, split, step, group_id, _solo, _value,
        _finite(_as_number(given_advantage, 'advantage')) as _advantage
    from (
        from _scored(source, behavior, ['advantage'])
        where _fail_with(
            if(
                _has(struct_pack(unpack(typeof([columns(*)]))), 'given_advantage'),
                null, 'The table lacks advantage.'
            )
        )
        union all by name select null as given_advantage where false
    )
),

_centered as (
    select *, _value - avg(_value) filter (_advantage is not null) over _group as _gap
    from _rollouts
    window _group as (partition by run_id, split, step, group_id, _solo)
),

_groups as (
    select
        run_id, split, step,
        count(_value) as _n,
        sum(_value) as _total,
        if(
            min(_value) filter (_advantage is not null) < max(_value) filter (_advantage is not null),
            sum(_advantage * _gap), 0
        ) as _pushed
    from _centered
    group by run_id, split, step, group_id, _solo
)

select
    run_id, split, step,
    sum(_n)::bigint as n_rollouts,
    count(*) filter (abs(_pushed) > 1e-12) as n_groups,
    sum(_total) / nullif(sum(_n), 0) as share,
    sum(_pushed) as push,
    case when sum(_pushed ** 2) > 1e-24 then sum(_pushed) / sqrt(sum(_pushed ** 2)) end as z
from _groups
group by run_id, split, step
order by run_id nulls first, split nulls first, step nulls first;
