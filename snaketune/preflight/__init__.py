"""Checks of an allocation's GPUs, software and network, before training is paid for."""
