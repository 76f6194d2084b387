# The primary config under reload=. It has no values, so it composes to what the user gave.
defaults:
  - _self_
  - data: null
  - model: null
  - task: null
  - optim: null
  - schedule: null
  - engine: null
