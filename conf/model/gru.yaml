defaults: [lstm, _self_]
core: gru
