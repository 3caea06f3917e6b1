"""The keys of the `cluster` section that say how jobs are checked and restarted."""

from snaketune.config.section import Section


class Supervision(Section):
    pass
