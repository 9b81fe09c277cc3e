"""Decode token IDs with a `tokenizer.json`. That file is data, so no model code runs."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from rlgroup_frames._errors import RlgroupError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(?<!\.json)")


def load_tokenizer(name: str | os.PathLike[str]) -> Callable[[int], str | None]:
    """From a file, a model's folder, or a name on the Hugging Face Hub."""
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise RlgroupError(
            "--tokenizer needs the extra: pip install 'rlgroup-frames[tokenizers]'"
        ) from None
    path = Path(name).expanduser()
    try:
        if isinstance(name, str) and _HUB_NAME.fullmatch(name) and not path.exists():
            tokenizer = Tokenizer.from_pretrained(name)
        else:
            tokenizer = Tokenizer.from_file(str(path / "tokenizer.json" if path.is_dir() else path))
        # From version 1 on, only a compiled one decodes. Trainers still install earlier versions.
        if hasattr(tokenizer, "compile"):
            tokenizer = tokenizer.compile()
    except Exception as error:  # the library raises plain Exception
        cause = str(error).partition("\n")[0]
        raise RlgroupError(
            f"The tokenizer {name} cannot be loaded: {cause}. Give a tokenizer.json, a folder that "
            "holds one, or a model's name on the Hugging Face Hub."
        ) from None

    def decode(token: int) -> str | None:
        if not 0 <= token < 2**32:
            return None
        # A first token may lose its leading space, so decode the token twice and keep the second.
        once, twice = (tokenizer.decode([token] * n, skip_special_tokens=False) for n in (1, 2))
        return str(twice.removeprefix(once)) or None

    return decode
