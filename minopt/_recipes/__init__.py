"""Records what made a triple, and works out the arguments that its maker gets at each step.

An argument such as the schedule in `adam(cosine_decay(0.1, 100))` passes through these modules:

1. When `adam` is defined, `annotations.py` reads each argument's *kind* from its annotation.
   `kinds.py` defines the kinds.
2. When the user calls `adam`, `recipe.py` has each kind check its argument, and stores the maker
   and the arguments as a *recipe*. The author's function has not run yet.
3. `template.py` replaces whatever can change in the recipe by placeholders, which gives the
   *template*. At each step it computes the values that those stand for, outside `jit`.
4. Inside `jit`, `arguments.py` puts the values in place of the placeholders, and calls the
   author's function with them.

`stage.py` defines the *stage*, the optimizer on buffers that `_lift` builds from a template.
"""
