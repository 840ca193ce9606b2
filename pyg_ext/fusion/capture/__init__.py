"""Turns ordinary torch code into expressions, by watching it run.

A large gather gives a `Lazy` tensor. Operations with a rule extend its expression. Any other makes it an ordinary
tensor, in place, and then runs as it always would. There is no tracer and there are no guards: the user's Python runs
at every call.
"""
