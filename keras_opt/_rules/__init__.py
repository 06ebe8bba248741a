"""A rule turns gradients into new weights.

In the formulas, `w` is a variable, or one row of it, and `g` is its gradient. `t` is the variable's
own count of updates, 1 at the first. `rate` is the learning rate times the group's scale. State
starts at zero, unless an argument says otherwise. A `None` gradient leaves a variable, its state
and its count alone; a gradient of zeros is an ordinary step.

`RowwiseAdagrad`, its two subclasses, `LazyAdam`, `PartialRowwiseAdam`, `SparseSGD`, `SparseAdagrad`
and `SparseFtrl` are row-wise, and the others are dense. A dense rule takes a sparse gradient as one
that is zero in all other rows. Its `norm`, `rms` and `sum` are over a whole variable, however that
is split over devices.

A variable's rows are its first axis, so each element of a vector is a row. A row is touched if a
sparse gradient names it, even with zeros, or if its dense gradient is not all zero. Repeated ids
are summed first. Other rows keep their values and state bit for bit, and are not decayed. A 16-bit
table has no master, which would triple its size.

Arithmetic and state are float32, or float64 for such variables, which doubles the sizes below. The
learning rate is a float32 variable unless `floatx` is float64.

`weight_decay`, a beta, `momentum` and `rho` may each be a `LearningRateSchedule`, in a group too.
It is read at the same count as the rate's. A dense rule also takes `shard_state=True`, with which
each device of data parallelism keeps and updates only its share of the state.

One call of `apply` unscales, accumulates, clips, updates, applies each variable's `constraint` (to
its master, if it has one), and averages. A call that only accumulates stops before clipping, and is
no update. Every rule takes these arguments:

Args:
    groups: A list of `Group`s, which combine. An entry may also be a dict such as
        `{"match": "bias", "weight_decay": 0.0}`, for the variables in whose path that regular
        expression is found. A dict sets every option: those that it leaves out are the rule's. A
        pattern that matches nothing is an error. The outcome is saved, as is that of
        `exclude_from_weight_decay`.
    clipnorm: The limit on each gradient's norm. Set at most one of the three limits. Decay is never
        part of what is clipped.
    clipvalue: The limit on each element's magnitude.
    global_clipnorm: The limit on the norm of all gradients, across all groups.
    use_ema: Whether to keep Keras's moving average, at 4 bytes a parameter. It is float32, so on
        TensorFlow `SwapEMAWeights` cannot swap it with 16-bit variables. Prefer
        `ExponentialAverage`.
    ema_momentum: The weight of the old average.
    ema_overwrite_frequency: If set, the weights take the average once in this many updates.
    loss_scale_factor: A fixed loss scale. `FP16Optimizer` has a dynamic one.
    gradient_accumulation_steps: If set, an update takes the mean over this many calls, at 4 bytes a
        parameter. A variable takes part if any of them gave it a gradient.
    schedule_counts: What schedules are read at under accumulation: the number of "calls", as in
        Keras, or of "updates".
    skip_nonfinite: Whether a call whose gradients hold NaN or infinity changes nothing, in the
        whole nesting, and counts in `skipped_steps`. It takes one more pass over the gradients.
    name: The optimizer's name.
"""
