import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager

from nnunet_ext.inference.resampling import DeviceResampling

from helpers import CPU

shapes = st.tuples(*[st.integers(2, 20)] * 3)


@given(
    shape=shapes,
    new_shape=shapes,
    spacing=st.sampled_from([(1, 1, 1), (5, 1, 1), (1, 1, 4), (5, 5, 1)]),
    order=st.sampled_from([1, 3]),
    order_z=st.sampled_from([0, 1]),
    more_options=st.sampled_from([{}, {}, {"separate_z_anisotropy_threshold": 9}]),
)
def test_resampling_equals_nnunets(shape, new_shape, spacing, order, order_z, more_options):
    options = {"is_seg": False, "order": order, "order_z": order_z, "force_separate_z": None} | more_options
    entries = {"resampling_fn_data": "resample_data_or_seg_to_shape", "resampling_fn_data_kwargs": options}
    stock = ConfigurationManager(entries | {"architecture": {}})
    arguments = (
        np.random.default_rng(0).standard_normal((2, *shape), np.float32),
        new_shape,
        spacing,
        (1, 1, 1),
    )
    actual = DeviceResampling(stock, CPU).resampling_fn_data(*arguments)
    np.testing.assert_allclose(actual, stock.resampling_fn_data(*arguments), atol=1e-4)
