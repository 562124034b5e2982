"""The training API. The way of a batch:

opening, nodes   what a store holds
samplers, draws  which source and origin each sample has
ranks            which samples are this rank's, step by step
kinds            how the arrays of a source line up: frame, positions, alignment, channels
recipe, layout   from fields to boxes, once; `expand` then makes each batch's crops of them
reader, outputs  the engine, and its slots as the user's tensors
loader           the epoch, its state, and what is done about unreadable samples
"""
