"""report.html: one file, with no script and nothing to fetch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import yaml

from snaketune.report import findings
from snaketune.report.chart import loss_chart


def render_page(metrics: dict[str, Any], run: Mapping[str, Any]) -> str:
    """`run` has the run's `name`, and maybe `model` and `config`."""
    config = run.get("config")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        percent=findings.percent,
        points=findings.points,
        p_text=findings.p_text,
        verdict=findings.verdict,
        scores_line=findings.scores_line,
        number="{:,}".format,
        loss=lambda value: "not measured" if value is None else f"{value:.3f}",
        words=lambda name: name.replace("_", " "),
    )
    return environment.get_template("report.html").render(
        name=run["name"],
        model=run.get("model"),
        config=config and yaml.safe_dump(config, sort_keys=False, allow_unicode=True),
        metrics=metrics,
        warnings=findings.warnings(metrics),
        chart=loss_chart(metrics["loss_curve"]),
    )
