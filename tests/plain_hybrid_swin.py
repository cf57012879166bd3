"""The hybrid Swin network written out from its paper and Swin's, as functions of a state dict."""

import itertools

import torch
import torch.nn.functional as F


class Weights:
    def __init__(self, tensors, prefix=""):
        self.tensors, self.prefix = tensors, prefix

    def __getitem__(self, name):
        return Weights(self.tensors, f"{self.prefix}{name}.")

    def get(self, name):
        return self.tensors.get(self.prefix + name)

    def affine(self):
        return self.get("weight"), self.get("bias")


def conv(x, w, stride=1, dilation=1):
    padding = [dilation * (k // 2) for k in w.get("weight").shape[2:]]
    return (F.conv3d if x.ndim == 5 else F.conv2d)(x, *w.affine(), stride, padding, dilation)


def unit(x, w, dilation=1):
    x, space = conv(x, w["conv"], dilation=dilation), tuple(range(2, x.ndim))
    x = (x - x.mean(space, keepdim=True)) / (x.var(space, correction=0, keepdim=True) + 1e-5).sqrt()
    gain, offset = w["norm"].affine()
    return (x.movedim(1, -1) * gain + offset).movedim(-1, 1)


def layer_norm(x, w):
    return F.layer_norm(x, x.shape[-1:], *w.affine())


def window_attention(x, w, window, shift):
    """Over (B, *size, C), as one attention among all tokens, masked to Swin's cyclically shifted windows."""
    size = torch.tensor(x.shape[1:-1])
    place = torch.cartesian_prod(*map(torch.arange, size))
    shift = torch.where(size > window, shift, 0)
    rolled = (place - shift) % ((size + shift + window - 1) // window * window)
    apart = place[:, None] - place[None]
    same_window = (rolled[:, None] // window == rolled[None] // window).all(-1)
    wrapped = (place < shift)[:, None] != (place < shift)[None]
    table = w.get("position_bias")
    heads = table.shape[1]
    index = (apart + window - 1).clamp(0, 2 * window - 2).unbind(-1)
    bias = table.view(*[2 * window - 1] * len(size), heads)[index].movedim(-1, 0)

    q, k, v = (
        F.linear(x.flatten(1, -2), *w["qkv"].affine()).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    )
    scores = q @ k.mT / q.shape[-1] ** 0.5 + bias
    out = scores.masked_fill(~same_window | wrapped.any(-1), -torch.inf).softmax(-1) @ v
    return F.linear(out.transpose(1, 2).flatten(2), *w["project"].affine()).view(x.shape)


def patches(x, stride):
    corners = itertools.product(*map(range, stride))
    return torch.cat(
        [x[:, *(slice(c, None, s) for c, s in zip(cs, stride, strict=True))] for cs in corners], -1
    )


def swin_stem(image, w, strides, window):
    x = F.linear(patches(image.movedim(1, -1), strides[0]), *w["stages.0.project"].affine())
    maps = [x]
    for stage, stride in enumerate(strides[1:], start=1):
        for index, shift in enumerate((0, window // 2)):
            block = w[f"stages.{stage}.{index}"]
            x = x + window_attention(
                layer_norm(x, block["attention_norm"]), block["attention"], window, shift
            )
            hidden = F.gelu(F.linear(layer_norm(x, block["mlp.0"]), *block["mlp.1"].affine()))
            x = x + F.linear(hidden, *block["mlp.3"].affine())
        merge = w[f"stages.{stage}.2"]
        x = F.linear(layer_norm(patches(x, stride), merge["norm"]), *merge["project"].affine())
        maps.append(x)
    return [each.movedim(-1, 1) for each in maps]


def mscam(left, right, w):
    def mlp(x):
        return F.linear(F.linear(x, *w["mlp.0"].affine()).relu(), *w["mlp.2"].affine())

    f = left * right
    channel = (mlp(f.flatten(2).mean(2)) + mlp(f.flatten(2).amax(2))).sigmoid()
    f_c = channel.view(*channel.shape, *[1] * (f.ndim - 2)) * f
    f_s = conv(torch.stack([f_c.mean(1), f_c.amax(1)], 1), w["conv"]).sigmoid() * f
    return (f_s + f).sigmoid()


def cnn_branch(x, w, strides):
    skips = []
    average, largest = (F.avg_pool3d, F.max_pool3d) if x.ndim == 5 else (F.avg_pool2d, F.max_pool2d)
    for level, stride in enumerate(strides):
        block, down = w[f"blocks.{level}"], w[f"downs.{level}"]
        h = unit(
            unit(unit(x, block["dilated.0"]).relu(), block["dilated.1"], 2).relu(), block["dilated.2"], 5
        )
        x = unit(h + (conv(x, block["shortcut"]) if h.shape != x.shape else x), block["last"]).relu()
        skips.append(x)
        x = conv(
            torch.cat([average(x, stride), largest(x, stride), conv(x, down["strided"], stride)], 1),
            down["join"],
        )
    return skips, x


def hybrid_swin(image, tensors, strides, groups, window):
    """The logits of every deep-supervision output, from fine to coarse."""
    w = Weights(tensors)
    left, right = (
        swin_stem(image[:, list(g)], w[f"swin_stems.{i}"], strides, window) for i, g in enumerate(groups)
    )
    skips, x = cnn_branch(image, w["cnn_stems.0"], strides)
    x, logits = torch.cat([left[-1], right[-1], x], 1), []
    for level in range(len(strides), -1, -1):
        x = unit(unit(x, w[f"decoder.blocks.{level}.0"]).relu(), w[f"decoder.blocks.{level}.1"]).relu()
        if level:
            x = x * mscam(left[level - 1], right[level - 1], w[f"mscams.{level - 1}"])
        if level < len(strides):
            logits.insert(0, conv(x, w[f"decoder.seg_layers.{level}"]))
        if level:
            up = F.conv_transpose3d if x.ndim == 5 else F.conv_transpose2d
            x = torch.cat(
                [
                    up(x, w[f"decoder.ups.{level - 1}"].get("weight"), stride=strides[level - 1]),
                    skips[level - 1],
                ],
                1,
            )
    return logits
