from damacy.agent.compiled import *  # noqa: F403
