"""Turn a run's sample into measures, and ask each the same five questions.

1. Is it rewarded or penalized? (`rewarded.py`)
2. When did it change? (`timing.py`)
3. In which slice of the rollouts is it concentrated? (`places.py`)
4. Does validation differ from training? (`places.py`)
5. What does it occur together with? (`companions.py`)
"""

from rlgroup_frames._measures.search import examined, structure  # noqa: F401 (they register)
