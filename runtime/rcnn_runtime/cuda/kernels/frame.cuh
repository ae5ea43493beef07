// A uint8 frame: (H, W, 3) BGR with any strides, negative ones too, or YUV 4:2:0.
#pragma once

struct Frame {
    const unsigned char* pixels;  // BGR, or the Y plane
    long long row_stride, column_stride, channel_stride;  // for YUV, of the chroma; V is U's next channel
    const unsigned char* chroma;  // the first U sample; null for BGR
    int height, width;
    int black_level, luma_gain, blue_from_u, green_from_u, green_from_v, red_from_v;  // gains are times 2^13

    // YUV is converted with FFmpeg's arithmetic on x86: the nearest chroma, and each term rounded down.
    __device__ void read_pixel(int y, int x, int (&bgr)[3]) const {
        if (!chroma) {
#pragma unroll
            for (int i = 0; i < 3; ++i) bgr[i] = pixels[y * row_stride + x * column_stride + i * channel_stride];
            return;
        }
        const unsigned char* sample = chroma + y / 2 * row_stride + x / 2 * column_stride;
        const int u = sample[0] - 128, v = sample[channel_stride] - 128;
        const int luma = (pixels[y * width + x] - black_level) * luma_gain >> 13;
        bgr[0] = luma + (u * blue_from_u >> 13);
        bgr[1] = luma + (u * green_from_u >> 13) + (v * green_from_v >> 13);
        bgr[2] = luma + (v * red_from_v >> 13);
#pragma unroll
        for (int& value : bgr) value = min(max(value, 0), 255);
    }
};
