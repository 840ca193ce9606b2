"""The choice of back end."""

import pytest

import pyg_ext
from pyg_ext.fusion import routing


def test_backend_nests_restores_and_refuses_unknown_names():
    with pyg_ext.backend("fused"):
        with pytest.raises(KeyError), pyg_ext.backend("messages"):
            raise KeyError
        assert routing.current_route() == "fused"
    with pytest.raises(ValueError, match="Unknown backend 'fast'"), pyg_ext.backend("fast"):
        pass
