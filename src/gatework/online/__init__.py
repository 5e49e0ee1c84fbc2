"""Learning forward in time, one step after another, in constant memory. Nothing here imports torch."""

from gatework.online.learner import Learner

__all__ = ["Learner"]
