! The hang of mpi_job.c in Fortran. It calls MPI through each of the three bindings in turn.
subroutine sum_by_header(comm)
    implicit none
    include 'mpif.h'
    integer :: comm, error
    double precision :: values(1) = 1
    call MPI_Allreduce(MPI_IN_PLACE, values, 1, MPI_DOUBLE_PRECISION, MPI_SUM, comm, error)
    if (nint(values(1)) /= 2) error stop 'wrong sum'
end subroutine

subroutine sum_by_module(comm)
    use mpi
    implicit none
    integer :: comm, error
    double precision :: values(2) = 1
    call MPI_Allreduce(MPI_IN_PLACE, values, 2, MPI_DOUBLE_PRECISION, MPI_SUM, comm, error)
    if (nint(values(2)) /= 2) error stop 'wrong sum'
end subroutine

subroutine solve_forever()
    do
        call sleep(1)
    end do
end subroutine

program job
    use mpi_f08
    implicit none
    type(MPI_Comm) :: row
    integer :: rank
    double precision :: values(3) = 1
    call MPI_Init()
    call MPI_Comm_rank(MPI_COMM_WORLD, rank)
    call MPI_Comm_split(MPI_COMM_WORLD, rank / 2, 0, row)
    call MPI_Comm_set_name(row, 'row')
    call sum_by_header(row%MPI_VAL)
    call sum_by_module(row%MPI_VAL)
    if (rank == 3) call solve_forever()
    call MPI_Allreduce(MPI_IN_PLACE, values, 3, MPI_DOUBLE_PRECISION, MPI_SUM, row)
    call MPI_Barrier(MPI_COMM_WORLD)
    call MPI_Finalize()
end program
