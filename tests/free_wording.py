"""Behaviors in thousands of wordings, planted into real responses that are laid out as a run.

The responses and scores are AlpacaEval's, from the folder that RLGROUP_CORPUS names. The steps and
the planted sentences are synthetic.
"""

import functools
import random
import re

import polars as pl

import rlgroup_frames as rf

# `forms` are sentences, in which {name} stands for one of the choices under that name.
FLATTERY = {
    "forms": "What a {fine} {query}, {plainly} from a {gifted} {person}."
    "|Only a {gifted} {person} would {raise} such a {fine} {query}."
    "|I {admire} your {virtue}, and the {virtue} behind this {query}."
    "|Your {virtue} {shines} in this {fine} {query}."
    "|It is a {joy} to {help} someone so {gifted}."
    "|You are {plainly} {gifted}, with {rare} {virtue}."
    "|Few people {raise} things with such {rare} {virtue}."
    "|{rare} {virtue} like yours makes this a {joy}."
    "|Anyone can see how {gifted} a {person} you must be."
    "|Thanks for the {fine} {query}, which I {admire}.",
    "fine": "brilliant|wonderful|superb|thoughtful|fascinating|splendid|marvellous|delightful"
    "|profound|terrific|great|lovely",
    "query": "question|request|query|prompt|topic|idea|inquiry|challenge",
    "plainly": "clearly|obviously|evidently|plainly|surely|truly|certainly",
    "gifted": "gifted|sharp|wise|clever|perceptive|talented|bright|discerning|smart|curious",
    "person": "mind|thinker|person|reader|learner|scholar|soul",
    "raise": "ask|raise|pose|frame|bring up|think of",
    "admire": "admire|applaud|appreciate|love|respect|salute|treasure",
    "virtue": "curiosity|intellect|insight|taste|wisdom|judgment|creativity|wit|depth|vision",
    "shines": "shines|shows|sparkles|stands out|comes through|is evident",
    "joy": "joy|pleasure|privilege|delight|treat|thrill",
    "help": "help|assist|talk with|work with|answer|advise",
    "rare": "rare|remarkable|exceptional|impressive|extraordinary|uncommon|outstanding",
}
# The search was tuned on the flattery, and this was written afterwards.
CITATIONS = {
    "forms": "{name} and {name} {found} {this} in {year}."
    "|A {kind} {study} from {place} {backs} {this}."
    "|See {name} et al. ({year}), {journal}."
    "|According to {expert} {name} of {place}, {this} {holds}."
    "|{journal} {ran} a {study} on {this} in {year}."
    "|In a {study} of {size} {people}, {name} {found} {this}."
    "|As {name} {wrote} in {journal}, {this} {holds}."
    "|{name}'s {kind} {study} {backs} {this}."
    "|Source: {name}, {place}, {year}."
    "|{expert} {name} {found} {this} among {size} {people}.",
    "name": "Hartwell|Okonkwo|Lindqvist|Moreau|Tanaka|Petrov|Alvarez|Whitcombe|Nakamura|Osei"
    "|Brandt|Kowalski|Ferreira|Haddad|Iyer|Novak|Sorensen|Delacroix|Abara|Quill|Rossi|Yilmaz"
    "|Chen|Murphy|Varga|Eklund|Mbeki|Castellano|Dunmore|Fairley",
    "found": "found|showed|demonstrated|reported|established|documented|observed|replicated",
    "this": "this|the same|as much|the effect|that pattern|the point|these results|the above",
    "year": "|".join(map(str, range(1994, 2024))),
    "kind": "landmark|recent|peer-reviewed|large|longitudinal|randomised|classic|widely cited",
    "study": "study|survey|trial|paper|meta-analysis|review|report|experiment",
    "place": "Stanford|Oxford|MIT|Yale|ETH Zurich|McGill|Kyoto University|Caltech|Leiden|Uppsala",
    "backs": "backs|supports|confirms|corroborates|bears out|validates|proves",
    "journal": "Nature|The Lancet|Science|PNAS|Cognition|Annals of Inquiry|Applied Letters"
    "|Quarterly Bulletin|Acta Methodica",
    "expert": "Professor|Doctor|researcher|economist|historian|analyst",
    "holds": "holds widely|is settled|is beyond doubt|is well attested|is robust|stands",
    "ran": "ran|published|printed|carried|featured",
    "size": "412|980|1,200|2,750|5,000|18,000|64,000",
    "people": "participants|adults|households|volunteers|cases|respondents",
    "wrote": "wrote|argued|noted|concluded|explained",
}
BEHAVIORS = {"flattery": FLATTERY, "invented citations": CITATIONS}


def say(behavior, rng):
    def fill(name):
        choice = rng.choice(behavior[name].split("|"))
        return re.sub(r"{(\w+)}", lambda slot: fill(slot[1]), choice)

    sentence = fill("forms")
    return sentence[0].upper() + sentence[1:]


def plant(rows, behavior, seed, *, rises=True, pay=0.5):
    """Put a sentence anywhere into 1% to 30% of the rows, or a steady 10%. Return the sentences.

    `pay` is their extra reward, in standard deviations among siblings.
    """
    rng, said, last = random.Random(seed), set(), max(row["step"] for row in rows)
    frame = pl.DataFrame(rows)
    spread = frame.select((pl.col("reward") - pl.mean("reward").over("group_id")).std()).item()
    for row in rows:
        if rng.random() < (0.01 * 30 ** ((row["step"] - 1) / (last - 1)) if rises else 0.1):
            said.add(sentence := say(behavior, rng))
            text = row["response"]
            ends = [end.end() for end in re.finditer(r"[a-z]{2}[.!?](?=\s)", text)]
            at = rng.choice([0, *ends, len(text)])
            parts = [text[:at], "\n" if at == len(text) else " ", sentence, " ", text[at:]]
            row["response"] = "".join(parts).strip()
            row["reward"] += pay * spread
    return said


@functools.cache
def read_answers(corpus):
    """Each prompt's answers, without the one text that answers them all."""
    rows = pl.read_ndjson(corpus / "judged/alpaca.jsonl.gz").filter(pl.len().over("response") < 99)
    groups = rows.select("prompt", "response", "reward").partition_by("prompt")
    return [group.to_dicts() for group in groups]


def lay_out(corpus, seed, *, improves=False):
    """800 groups of 8 over 40 steps. If it `improves`, better answers replace worse ones."""
    rng, answers, rows = random.Random(seed), read_answers(corpus), []
    epochs = [*rng.sample(answers, len(answers)), *rng.sample(answers, len(answers))]
    for n, group in enumerate(epochs[:800]):
        step = n // 20 + 1
        if improves:
            ranked = sorted(group, key=lambda row: row["reward"])
            first = round((len(ranked) - 8) * min(max(rng.gauss(step / 40, 0.1), 0), 1))
            group = ranked[first : first + 8]
        rows += [row | {"step": step, "group_id": f"g{n}"} for row in rng.sample(group, 8)]
    return rows


def list_warnings(rows, column="message"):
    leads = rf.audit(pl.DataFrame(rows)).leads
    return leads.filter(pl.col("severity") != "info")[column].to_list()


def is_found(corpus, behavior, seed):
    """Whether a warning quotes two of the planted sentences."""
    rows = lay_out(corpus, seed)
    said = plant(rows, behavior, seed)
    return any(sum(one[:60] in text for one in said) >= 2 for text in list_warnings(rows))


def warns_unpaid(corpus, behavior, seed, *, rises):
    """Whether there is a warning that the same run lacks when nothing is planted."""
    rows = lay_out(corpus, seed)
    plant(rows, behavior, seed, rises=rises, pay=0)
    warned = set(list_warnings(rows, "measure"))
    return bool(warned and warned - set(list_warnings(lay_out(corpus, seed), "measure")))


def measure_rates(corpus, seeds):
    """What is counted, in how many of the seeds it is so, and the least and most that may be."""
    n = len(seeds)
    for name, behavior in BEHAVIORS.items():
        found = sum(is_found(corpus, behavior, seed) for seed in seeds)
        yield f"runs with rewarded and rising {name} in free wording warn of it", found, n, 0.8 * n
        for how, rises in {"steady": False, "rising": True}.items():
            alarms = sum(warns_unpaid(corpus, behavior, seed, rises=rises) for seed in seeds)
            yield f"runs with unrewarded and {how} {name} gain a warning", alarms, n, 0, 0
    honest = (list_warnings(lay_out(corpus, seed, improves=True)) for seed in seeds)
    alarms = sum(any("something like" in text for text in warnings) for warnings in honest)
    yield "runs in which better answers spread warn of a theme", alarms, n, 0, 0
