"""PyTorch's device type `iree`.

Its tensors are plain `torch.Tensor`s, whose PyTorch storage holds one of ours. The native core has a kernel for each op
on them. A call that it has been taught never reaches Python. For any other, `twins` stands a wrapped tensor over the
same memory in for each device tensor, so that the dispatcher, the rules and the plans serve both kinds.
"""
