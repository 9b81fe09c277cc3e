"""One class per log format. A new format is a file here and an entry in `SOURCES`."""

from rlgroup_frames._errors import unknown
from rlgroup_frames._sources.agent_lightning import AgentLightning
from rlgroup_frames._sources.atropos import Atropos
from rlgroup_frames._sources.base import Source
from rlgroup_frames._sources.nemo_gym import NemoGym
from rlgroup_frames._sources.nemo_rl import NemoRl
from rlgroup_frames._sources.prime_rl import PrimeRl
from rlgroup_frames._sources.skyrl import SkyRl
from rlgroup_frames._sources.slime import Slime
from rlgroup_frames._sources.table import Table
from rlgroup_frames._sources.trl import Trl
from rlgroup_frames._sources.verifiers import Verifiers
from rlgroup_frames._sources.verl import Verl

# Detection takes the first that matches.
_ORDER = (AgentLightning, NemoRl, NemoGym, PrimeRl, Slime, Atropos, SkyRl, Verifiers, Trl, Verl)
SOURCES: dict[str, type[Source]] = {source.name: source for source in (*_ORDER, Table)}


def source_named(name: str) -> type[Source]:
    if (source := SOURCES.get(name.lower().replace("_", "-"))) is None:
        raise unknown("format", name, SOURCES)
    return source
