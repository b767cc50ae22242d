// What the kernels of a convolution share. Axes are the batch, down, across and the channels.
#pragma once
#include "activation.cuh"
#include "launch.cuh"

struct Strides {
    i64 batch, row, column, channel;

    DEVICE i64 at(int image, int y, int x, int c) const { return image * batch + y * row + x * column + c * channel; }
};

struct Pixel {
    int image, y, x;
};

struct Convolution {
    const ELEMENT *x, *weight, *bias, *gate;
    OUTPUT* out;
    Strides of_x, of_out, of_gate;
    // Channels and filters are those of one group.
    int batch, groups, channels, filters;
    int sides[2], out_sides[2], kernel[2], stride[2], padding[2], dilation[2];

    DEVICE int pixels() const { return batch * out_sides[0] * out_sides[1]; }
    DEVICE int depth() const { return kernel[0] * kernel[1] * channels; }
    DEVICE bool has(int y, int x) const { return u32(y) < sides[0] && u32(x) < sides[1]; }

    DEVICE Pixel locate(u32 pixel) const {
        u32 line = pixel / out_sides[1];
        return {int(line / out_sides[0]), int(line % out_sides[0]), int(pixel % out_sides[1])};
    }

    // Where a pixel's window starts in `x`. That of a pixel past the last is far above the image.
    DEVICE Pixel corner(int pixel) const {
        Pixel at = locate(pixel);
        return {at.image, pixel < pixels() ? at.y * stride[0] - padding[0] : -(1 << 30) - (1 << 18), at.x * stride[1] - padding[1]};
    }

    DEVICE float finished(float sum, int filter) const { return activate<ACTIVATION>(sum + (bias ? widen(bias[filter]) : 0)); }
};

// A place in a window. The weights of a filter run through the channels, then across, then down, so a row of a window
// is one stretch of an image whose channels are last.
struct Tap {
    int y, x, channel;

    DEVICE Tap(const Convolution& c, u32 k) {
        u32 tap = k / c.channels;
        y = tap / c.kernel[1] * c.dilation[0], x = tap % c.kernel[1] * c.dilation[1], channel = k % c.channels;
    }

    DEVICE void advance(const Convolution& c, int channels = 1) {
        if ((channel += channels) < c.channels) return;
        channel = 0, x += c.dilation[1];
        if (x == c.kernel[1] * c.dilation[1]) x = 0, y += c.dilation[0];
    }
};

// The results that a block makes. Neighbouring blocks share their pixels, so that `x` is read once.
template <int PIXELS, int FILTERS> struct TilePlace {
    int group, pixel, filter;

    DEVICE explicit TilePlace(const Convolution& c) {
        u32 across = ceil_div(c.filters, FILTERS), band = blockIdx.x / across;
        group = band % c.groups, pixel = band / c.groups * PIXELS, filter = blockIdx.x % across * FILTERS;
    }
};
