"""Experts as DTensors over a DeviceMesh's dimension "ep", with the other dimensions data parallel.

Parameters always hold the experts in their own order, split as DTensor splits them. So optimizers,
FSDP2 and checkpoints need to know nothing of epflow.
"""
