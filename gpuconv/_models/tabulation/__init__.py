"""`accelerate(tabulate=True)`: replaces a radial network with a RadialTable for as long as the two agree.

The network belongs to the user and may change at any time, so each call *probes* it: it runs the network on a few
lengths, and reduces the weights at each to one sum and its slope. `tables` decides from the probe whether to use the
table, to fit it again (`fits`), or to run the network *exactly*, that is, with no table.

A network that sees the species has a table for each pair of them (`pairs`), and each is treated in that way. Fitted
tables are kept on disk (`store`).
"""
