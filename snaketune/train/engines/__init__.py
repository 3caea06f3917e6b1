"""An engine decides where tensors live, and how a step runs over them. See base.py."""

ENGINES = {
    "torch": "snaketune.train.engines.pytorch:TorchEngine",
    "colossalai": "snaketune.train.engines.colossal.engine:colossal_engine",
}
"""By `train.engine`. They are named and not imported, since each has packages of its own."""
