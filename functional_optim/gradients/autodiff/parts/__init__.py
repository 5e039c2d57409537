"""Which slices and rows of a `sparse=` leaf the loss reaches.

The core follows whole values, and imports nothing from here. A `sparse=` leaf enters it with the kind
`Table.WHOLE`. That kind recognises the equations that keep its slices apart or choose among its rows
(`tables`), and makes a step of each (`steps`) that hands finer flags back.
"""
