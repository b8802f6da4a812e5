"""The device's side of a step: pools, batch packing, the compiled programs and sampling."""
