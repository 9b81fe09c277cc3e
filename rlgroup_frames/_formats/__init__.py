"""The log formats. To add one, write a module in `trainers/` and list its class here."""

from rlgroup_frames._errors import make_unknown_error
from rlgroup_frames._formats.base import Format
from rlgroup_frames._formats.guessing.table import Table
from rlgroup_frames._formats.rescored import Rescored
from rlgroup_frames._formats.trainers.agent_lightning import AgentLightning
from rlgroup_frames._formats.trainers.areal import Areal
from rlgroup_frames._formats.trainers.art import Art
from rlgroup_frames._formats.trainers.atropos import Atropos
from rlgroup_frames._formats.trainers.harbor import Harbor
from rlgroup_frames._formats.trainers.inspect_ai import Inspect
from rlgroup_frames._formats.trainers.ms_swift import MsSwift
from rlgroup_frames._formats.trainers.nemo_gym import NemoGym
from rlgroup_frames._formats.trainers.nemo_rl import NemoRl
from rlgroup_frames._formats.trainers.open_instruct import OpenInstruct
from rlgroup_frames._formats.trainers.prime_rl import PrimeRl
from rlgroup_frames._formats.trainers.rllm import Rllm
from rlgroup_frames._formats.trainers.roll import Roll
from rlgroup_frames._formats.trainers.skyrl import SkyRl
from rlgroup_frames._formats.trainers.slime import Slime
from rlgroup_frames._formats.trainers.tau2 import Tau2
from rlgroup_frames._formats.trainers.tinker import Tinker
from rlgroup_frames._formats.trainers.tracked_samples import OpenRlhf, VerlGenerations
from rlgroup_frames._formats.trainers.trl import Trl
from rlgroup_frames._formats.trainers.verifiers import Verifiers
from rlgroup_frames._formats.trainers.verl import Verl

# Detection tries them in this order, and takes the first that matches.
_ORDER = (
    *(Tinker, Art, Rllm, Areal, Roll, OpenInstruct, Inspect, Harbor, Tau2),
    *(AgentLightning, NemoRl, NemoGym, PrimeRl, Slime, Atropos, SkyRl, Verifiers, Trl, Verl),
    *(MsSwift, VerlGenerations, OpenRlhf),
)
FORMATS: dict[str, type[Format]] = {source.name: source for source in (*_ORDER, Table, Rescored)}


def get_format(name: str) -> type[Format]:
    if (source := FORMATS.get(name.lower().replace("_", "-"))) is None:
        raise make_unknown_error("format", name, FORMATS)
    return source
