layers:
  - {type: embedding, nop: 128}
  - {type: transformer, heads: 4, depth: 2}
  - {type: layernorm}
  - {type: fc, nop: auto}
