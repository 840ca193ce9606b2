"""Times unchanged scripts under stock and under `pyg-ext run`.

program    what a folder's programs are
observer   runs a script, and watches and stops it from outside
race       the method
table      the results as Markdown, with their targets
"""
