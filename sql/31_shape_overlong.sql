-- How much of the penalty applies, for an excess measured in buffers.
create or replace macro _overlong_share(excess, capped) as
case
    when excess < 0 then 0
    when excess > 1 and capped and not isnan(excess) then 1
    else excess
end;

-- The same rows plus shaped_reward: reward minus DAPO's overlong penalty.
create or replace macro shape_overlong(
    source, max_tokens, buffer, factor := 1, capped := false
) as table
select
    columns(lambda c: lower(c) != 'shaped_reward'),
    case
        when buffer <= 0 then error('The overlong buffer must be at least one token.')
        else _as_number(reward, 'reward') - factor::double * _overlong_share(
            (_as_number(response_tokens, 'response_tokens') - (max_tokens::double - buffer))
                / buffer,
            capped
        )
    end as shaped_reward
from query_table(source)
where _check_columns(
    struct_pack(unpack(typeof([columns(*)]))), ['reward', 'response_tokens'], []
);
