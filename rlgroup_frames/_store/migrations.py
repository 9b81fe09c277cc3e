"""Encode manifests, and decode those of every released format. Parts are never rewritten."""

import re
from pathlib import Path
from typing import Any

import msgspec
from xxhash import xxh3_128_hexdigest

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._formats.places import make_run_key
from rlgroup_frames._store.manifest import FORMAT_VERSION, Manifest

_CHECKSUM = re.compile(rb',"checksum":"(.{32})"}\Z', re.DOTALL)


class _Header(msgspec.Struct):
    format_version: int = 0


def encode_manifest(manifest: Manifest) -> bytes:
    """JSON whose last field is a digest of all that precedes it."""
    body = msgspec.json.encode(manifest).removesuffix(b"}")
    return body + f',"checksum":"{xxh3_128_hexdigest(body)}"}}'.encode()


def decode_manifest(text: bytes, store: Path) -> Manifest:
    try:
        version = msgspec.json.decode(text, type=_Header).format_version
        if version > FORMAT_VERSION:
            raise RlgroupError(
                f"{store} has store format {version}, but this version reads only formats up to "
                f"{FORMAT_VERSION}. Upgrade rlgroup-frames."
            )
        checksum = _CHECKSUM.search(text)
        if checksum and checksum[1] != xxh3_128_hexdigest(text[: checksum.start()]).encode():
            raise msgspec.DecodeError("its checksum does not match")
        if version == 1:
            return msgspec.convert(_upgrade_format_1(msgspec.json.decode(text), store), Manifest)
        manifest = msgspec.json.decode(text, type=Manifest)
        return _upgrade_format_2(manifest) if version == 2 else manifest
    except (msgspec.MsgspecError, KeyError, TypeError) as error:
        raise RlgroupError(
            f"{store / 'manifest.json'} is damaged ({error}). Audit the logs into a new folder."
        ) from None


def _upgrade_format_2(manifest: Manifest) -> Manifest:
    """Format 2 marked only whole logs as copies, and not single steps."""
    for count in (count for log in manifest.logs if log.copy_of for count in log.step_counts()):
        count.copied = True
    manifest.format_version = FORMAT_VERSION
    return manifest


def _upgrade_format_1(old: dict[str, Any], store: Path) -> dict[str, Any]:
    """Format 1 listed logs by path, and kept its results only as published files."""
    logs = []
    for path, file in old["files"].items():
        layout = file["layout"]
        if layout["container"].get("compression") == "bzip2":
            layout["container"]["compression"] = "bz2"
        home = make_run_key(file["root"], layout["format"], layout.get("name", ""))
        chunks = [chunk | {"parts": chunk.get("segments", [])} for chunk in file["chunks"]]
        for chunk in chunks:
            # Format 1 did not count characters. Estimate them from the log's bytes.
            per_row = (chunk["end"] - chunk["start"]) // max(1, chunk.get("records", 0))
            for count in (count for rows in chunk["parts"] for count in rows.get("steps", [])):
                count.append(count[3] * per_row)
        logs.append(
            {"path": path, "home": home, "run": home, "layout": layout, "chunks": chunks}
            | {"parsed_with": old["parsed_by"]}
        )
    results = {
        "evidence_" + path.stem.replace("-", "_"): f"../evidence/{path.name}"
        for path in sorted(store.glob("evidence/*.parquet"))
    }
    if (store / "findings.parquet").exists():
        results["findings"] = "../findings.parquet"
    return {
        "settings": old["settings"],
        "logs": logs,
        "passed_over": {path: why[:2] for path, why in old["passed_over"].items()},
        "summaries": old["summaries"],
        "results": results,
    }
