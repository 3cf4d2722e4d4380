"""What a maker's arguments may be, and the record of those that made a triple.

An argument such as the schedule in `adam(cosine_decay(0.1, 100))` passes through these modules:

1. When `adam` is defined, `annotations.py` reads each argument's *kind* from its annotation.
   `kinds.py` defines the kinds.
2. When the user calls `adam`, `recipe.py` has each kind check its argument, and stores the maker
   and the arguments as a *recipe*. The author's function has not run yet.
3. `template.py` replaces whatever can change in the recipe by placeholders, which gives the
   *template*. At each step it computes the values that those stand for, outside `jit`.
4. Inside `jit`, `_stages/maker_arguments.py` puts the values in place of the placeholders, and
   calls the author's function with them.

`schedules.py`, `hyperparams.py` and `by_path.py` have the values that users pass.
"""
