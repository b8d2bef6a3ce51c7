"""The graphs of `torch.compile` as data, and the program that compiles them on a server.

A client has only the modules that both sides need: wire, vocabulary, sizes and composites.
"""
