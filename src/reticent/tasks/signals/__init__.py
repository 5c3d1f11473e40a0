"""Traffic signal control with two simulators: a JAX model for training, and SUMO for evaluation.

- Scenarios: `scenario`, `grid`, `cities`, `custom`, `downloads` and `cache`.
- Loading, in a worker process: `loader`, `demand`, `programs`, `routing`, `network_builder` and
  `table_builder`.
- The JAX simulator ("fast"): `simulator`, `car_following` and `tables`.
- SUMO, in worker processes: `sumo_runtime` and `sumo_simulation`.
- Common to both simulators: `task`, `network`, `lights` and `controllers`.

The terms are SUMO's. An edge is a one-way road of one or more lanes. A connection joins a lane to a lane of
the next edge, and a link is a connection that a signal controls. A phase is a string with one light per link.
"""
