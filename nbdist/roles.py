"""Workers and parameter servers, over torch's groups or MPI's communicators."""

from nbdist.collectives.roles import Role, RoleMaker, SymmetricRoleMaker

__all__ = ["Role", "RoleMaker", "SymmetricRoleMaker"]
