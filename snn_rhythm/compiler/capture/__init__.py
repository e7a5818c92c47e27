"""Records a real call of a model: its tensor operations as a graph, and all else that it read as guards.

`recorder` lists the operations. `watch` follows each line of Python, and `reach` keeps what those lines can reach.
Whatever `objects` does not understand ends the recording with a `Refusal`, and the call goes on as a plain one.
"""
