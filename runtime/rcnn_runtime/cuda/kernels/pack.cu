// Copies a strided or YUV frame into C-ordered BGR. Grid (ceil(H * W / 256)), 256 threads.
#include <frame.cuh>

struct Arguments {
    Frame frame;
    unsigned char* packed;
};

extern "C" __global__ void __launch_bounds__(256) pack_frame(const __grid_constant__ Arguments a) {
    const int pixel = blockIdx.x * 256 + threadIdx.x, y = pixel / a.frame.width, x = pixel % a.frame.width;
    if (y >= a.frame.height) return;
    int bgr[3];
    a.frame.read_pixel(y, x, bgr);
    for (int channel = 0; channel < 3; ++channel) a.packed[3 * size_t(pixel) + channel] = bgr[channel];
}
