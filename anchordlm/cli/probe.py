"""The `probe` commands."""

from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from anchordlm.backbones.description import describe
from anchordlm.backbones.loading import load_backbone
from anchordlm.cli.text import plain
from anchordlm.envs.loading import load_env
from anchordlm.evaluation.probes import ancestry
from anchordlm.utils.errors import InputError
from anchordlm.utils.storage import write_versioned


def probe_ancestry(
    name: str, family: str | None, env: str, options: dict[str, Any], out: Path, count: int, depth: int, seed: int
) -> None:
    record, picture = out / "ancestry.json", out / "ancestry.png"
    if record.exists() or picture.exists():
        raise InputError(f"{out} already holds an ancestry probe. Choose another --out.")
    if (codec := describe(name, family).codec).uniform_canvas:
        raise InputError("The ancestry probe reveals masked tokens, and DiffusionGemma has no masks.")
    targets = ancestry.find_targets(load_env(env, **options).test, codec, count, depth, seed)
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Can't write to {out}: {error.strerror}. Choose another --out.") from None
    backbone = load_backbone(name, family=family)
    points = ancestry.probe(backbone, targets, depth, seed)
    source = {"backbone": name, "revision": backbone.revision, "env": env, "seed": seed, "targets": len(targets)}
    write_versioned(record, "probe", {**source, "points": points})
    ancestry.plot(points, picture)

    table = Table("noise", "order", *map(str, range(1, depth + 1)), box=box.SIMPLE_HEAD, pad_edge=False)
    for start in range(0, len(points), depth + 1):
        first, *rest = points[start : start + depth + 1]
        table.add_row(str(first["noise"]), first["order"], *map(_gain, rest))
    console = Console(highlight=False)
    console.print(
        f"Nats gained on {len(targets)} targets by the number of words revealed, with 95% intervals over tasks:", table
    )
    console.print(plain(f"The plot is {picture}."), soft_wrap=True)


def _gain(point: dict[str, Any]) -> str:
    bounds = " to ".join(f"{bound:.2f}" for bound in point["gain_interval"] or ())
    return f"{point['gain']:+.2f}\n{bounds}".rstrip()
