// The launchers, one for each kernel file.
#pragma once

#include "cuda/plan.hpp"

namespace fusenorm::cuda {

void launch_planned(const NormForward& problem, const Plan& plan, const DeviceScope& device);
void launch_planned(const NormBackward& problem, const Plan& plan, const DeviceScope& device);
void launch_planned(const RopeForward& problem, const Plan& plan, const DeviceScope& device);
void launch_planned(const RopeBackward& problem, const Plan& plan, const DeviceScope& device);
void launch_planned(const GatedNormForward& problem, const Plan& plan, const DeviceScope& device);
void launch_planned(const GatedNormBackward& problem, const Plan& plan, const DeviceScope& device);
void launch_planned(const ActivationForward& problem, const Plan& plan, const DeviceScope& device);
void launch_planned(const ActivationBackward& problem, const Plan& plan, const DeviceScope& device);
void launch_planned(const Dequantize& problem, const Plan& plan, const DeviceScope& device);
void launch_planned(const TileCast& problem, const Plan& plan, const DeviceScope& device);
void launch_column_sums(const ColumnSums& sums, int64_t width, const DeviceScope& device);

}  // namespace fusenorm::cuda
