# Where loss=NAME has model_defaults, they win over these.
_target_: ${oc.select:model_defaults._target_,torchpolicy.models.ActorCritic}
encoder: auto       # a CNN for each image; every other observation is flattened
hidden: ${oc.select:model_defaults.hidden,[64,64]}  # of the actor, and of an on-policy critic
activation: ${oc.select:model_defaults.activation,tanh}  # tanh, relu, elu or silu
normalize_observations: true
normalize_images: true  # those whose bounds are not a picture's, which lie within -1 and 255
normalize_values: true
prev_action: false  # the previous action as an input
prev_reward: false
critic_only: []     # entries of a Dict observation that the actor and the export do without
init_log_std: null  # of continuous actions, where the bounds are -1 and 1; null: 0, and lower for several in a3c, a2c and ppo
learn_std: true     # false keeps it there
components: 1       # more makes it a mixture of Gaussians, for demonstrations that disagree
distribution: ${oc.select:model_defaults.distribution,null}  # replaces the Gaussian: +model.distribution._target_=my_module.Beta
