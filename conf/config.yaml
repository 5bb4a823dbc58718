defaults:
  - _self_
  - exploration: sample
  - loss: a3c
  - env: gymnasium
  - model: auto
  - schedule: linear
  - tracker: null
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: default

name: run
seed: 0
total_steps: 250_000  # real env steps, over all workers
resume: null          # a run directory to continue in place
init_from: null       # a run directory whose policy starts this run
trust: false          # true: run whatever code resume, init_from or data.source names
env:
  id: CartPole-v1     # any Gymnasium id; module:Id imports the module first

fine_tune:            # only when init_from is a clone or an offline run
  critic_steps: null  # the critic first learns alone; null: a tenth of the run, up to 10,000
  min_std: 0.4        # of continuous actions, where the bounds are -1 and 1
  trial_episodes: 3   # in each of 20 trials; weights that fall behind the clone are not released

eval:
  every: null         # env steps; 0: only at the end; null: a tenth of the run, as the cost allows
  episodes: 10
  max_steps: null     # cuts an episode; null: past any time limit, and at 10,000 to 30,000
  video: false        # adds a clip of each evaluation to TensorBoard
  stop_at: null       # ends the run at the first evaluation that reaches this return
  patience: null      # ends it after so many evaluations in a row with no new best
  env:                # a held-out env for evaluation; what is not given is training's
    id: null          # another id inherits no kwargs
    kwargs: {}        # +eval.env.kwargs.NAME=VALUE
    wrappers: null
checkpoint:
  every: null         # env steps; null: a tenth of the run, or 5 minutes; 0: only at the end
log_every: null       # env steps; null: a hundredth of the run, or 10 seconds

device: auto          # cpu, cuda or cuda:N; auto: a GPU for images and large networks
threads: auto         # per process
compile: auto         # true: always compile; false: plain eager torch
engine: local         # ray: A3C's workers are Ray actors, here or on the cluster at RAY_ADDRESS
rank_timeout: 900     # seconds that the ranks of a torchrun job wait for each other
groups: {}            # parts of the model with their own lr, grad_clip, every or target_rate
hooks: null           # a subclass of torchpolicy.Hooks: +hooks._target_=my_module.MyHooks
callbacks: []         # subclasses of torchpolicy.Callback: [{_target_: my_module.Curriculum}]

hydra:
  help:
    template: ${settings_help:}
  output_subdir: null  # written by the run, once it knows that it overwrites no other run
  job:
    name: train
    chdir: false
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}-${name}-${unique_id:}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}-${name}-${unique_id:}
    subdir: ${job_name:${hydra.job.num},${hydra.overrides.task}}
  callbacks:
    sweeps:
      _target_: torchpolicy.training.sweeps.SweepSetup
