"""The `colossalai` engine. It runs only with envs/colossalai.txt first on the path."""

from snaketune.train.engines.colossal.stand_ins import replace_unused_imports

replace_unused_imports()
