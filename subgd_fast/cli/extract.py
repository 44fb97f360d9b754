"""subgd extract"""

from argparse import Namespace
from pathlib import Path
from typing import Any

from ..diagnosis.diagnosing import of_contents
from ..errors import InputError
from ..ranks import Ranks
from ..sizes import format_size
from ..subspace.extraction import Extraction
from ..subspace.subspace_file import SubspaceFile
from .job import joined_job
from .text import facts, form_of

# Passed on only where they are given, so that the defaults live in one place.
_OPTIONS = (
    "memory",
    "method",
    "oversampling",
    "iterations",
    "seed",
    "weighting",
    "scaling",
    "dtype",
    "form",
    "per_tensor",
    "compress",
    "backend",
    "device",
)


def run(args: Namespace) -> dict[str, Any] | None:
    """Only rank 0 has a report."""
    with joined_job(args) as distributed:
        report = _extract(args, distributed)
        return None if Ranks.of(distributed).index else report


def _extract(args: Namespace, distributed: bool) -> dict[str, Any]:
    if args.out is None and not args.dry_run:
        raise InputError("Name the subspace file with -o, or ask for --dry-run.")
    options = {key: value for key in _OPTIONS if (value := getattr(args, key)) is not None}
    extraction = Extraction(
        args.base,
        args.checkpoints,
        args.rank,
        out=args.out,
        update=args.update,
        include=args.include,
        exclude=args.exclude,
        buffers=args.buffers,
        rename=dict(args.rename or ()),
        distributed=distributed,
        **options,
    )
    schedule, source = extraction.plan, extraction.source
    report = {
        "dry_run": args.dry_run,
        "checkpoints": list(map(str, extraction.files)),
        "parameters": source.layout.size,
        "ranks": source.share.processes.count,
        "tensors": len(source.layout.names),
        "left_out": extraction.left_out,
        "form": schedule.form,
        "per_tensor": bool(args.per_tensor),
        "compression_loss": None,
        "method": schedule.method,
        "method_reason": schedule.reason,
        "passes": schedule.passes,
        "read_bytes": schedule.passes * extraction.bytes_per_pass,
        "memory_bytes": schedule.memory_bytes,
        "disk_bytes": extraction.disk_bytes,
    }
    if args.dry_run:
        return report
    extraction.save()
    if source.share.processes.index:  # other ranks may not see the new file yet
        return report
    file = SubspaceFile(args.out)
    return {
        **report,
        "file": args.out,
        "disk_bytes": Path(args.out).stat().st_size,
        "rank": file.rank,
        "per_tensor": file.contents.per_tensor,
        "compression_loss": file.contents.compression_loss,
        "task_count": file.contents.task_count,
        "effective_rank": file.contents.effective_rank,
        "captured_energy": file.contents.captured_energy(file.rank),
        "verdict": of_contents(file.contents).verdict,
    }


def render(report: dict[str, Any]) -> str:
    lines: dict[str, Any] = {
        "checkpoints": len(report["checkpoints"]),
        "parameters": f"{report['parameters']:,} in {report['tensors']} tensors",
        "left out": ", ".join(f"{len(names)} {why}" for why, names in report["left_out"].items())
        or "no tensor",
        "form": form_of(report),
        "method": f"{report['method']}, because {report['method_reason']}",
        "passes": f"{report['passes']}, reading {format_size(report['read_bytes'])} in all",
        "memory": f"about {format_size(report['memory_bytes'])}",
        "disk": format_size(report["disk_bytes"]),
    }
    if report["method"] == "randomized":
        lines["passes"] += "; more if the spectrum is flat or very steep"
    if report["ranks"] > 1:
        lines["memory"] += f" on each of {report['ranks']} ranks"
    if not report["dry_run"]:
        lines["rank"] = f"{report['rank']}, holding {report['captured_energy']:.1%} of the energy"
        lines["effective rank"] = f"{report['effective_rank']:.2f} of {report['task_count']} tasks"
        lines["will it help"] = f"{report['verdict']}; `subgd inspect` says why"
        lines["written to"] = report["file"]
    return facts(lines)
