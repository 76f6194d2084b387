defaults:
  - model: deep
  - _self_

note: none
